"""`cmd` and `__command__`: another HTTP server, which a worker supervises and a mount proxies."""
