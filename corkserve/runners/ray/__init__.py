"""Runs workers on a Ray cluster. Ray places and restarts them, and carries no request.

The supervisor starts one more process, the `driver`. It keeps a `crew` for each runner, in which
each `member` stands for one actor. The actor, a `host`, runs an ordinary worker as its child.
"""
