"""Describes an application to Kubernetes, which places, restarts and scales its processes.

`release` decides what runs, `manifests` makes objects of that, and `text` prints them.
"""
