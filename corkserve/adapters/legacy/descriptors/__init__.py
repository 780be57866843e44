"""The descriptors of `corkserve.io`: each reads one kind of body, and writes it."""
