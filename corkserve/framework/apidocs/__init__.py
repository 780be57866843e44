"""A service's descriptions of itself: /schema.json, /docs.json and the page at /."""

from corkserve.framework.apidocs.documents import RouteDoc, openapi_document, service_schema
from corkserve.framework.apidocs.page import api_page

__all__ = ["RouteDoc", "api_page", "openapi_document", "service_schema"]
