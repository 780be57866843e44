"""OpenTelemetry. Only `choices` may be imported before it is known to be wanted."""
