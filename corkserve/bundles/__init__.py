"""Bundles: a service's source, locked requirements and models under one tag, and their images.

`build` makes one and `store` keeps it. `serving` runs it, and `containers` makes an image of it.
"""
