"""Tasks: requests that are stored, and answered later. Only a service that has some imports this.

`routes` stores a request, `feeder` starts it on the request path with no deadline, and `store`
keeps it and its response.
"""
