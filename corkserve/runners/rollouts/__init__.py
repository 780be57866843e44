"""Rollouts: a second set of workers on other model versions, which gets a share of the requests.

The canary has its own copy of each runner that uses one of the models, and of each that calls such
a runner. So a request picks its version once, in the API server, and no worker knows of a rollout.
The supervisor keeps the state (`manager.py`), and publishes it as a revision.
"""
