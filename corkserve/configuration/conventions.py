"""The points on which BentoML and corkserve disagree, as settings that the source's import picks.

Source that imports `corkserve` gets the defaults. `alias_bentoml` switches a process to BentoML's.
Read them when a service or a codec is built, and never for each request.
"""

from __future__ import annotations

from typing import NamedTuple


class Conventions(NamedTuple):
    """Each field says what BentoML does, and corkserve by default does not."""

    ignores_unknown_keywords: bool = False  # Of `@service`. They get a notice, and not an error.
    ignores_unresolved_return_hints: bool = False  # Likewise.
    writes_nan_as_null: bool = False  # In JSON, but for a `float` that is hinted outside a model.
    sends_any_text_bare: bool = False  # With no quotes, even if the hint is not `str`.
    sends_non_arrays: bool = False  # A method that is hinted to return an array may return a dict.
    allows_built_in_paths: bool = False  # POST /metrics runs a method, and GET is still ours.
    validates_calls: bool = False  # From Python: converts plain values, and drops extra ones.
    takes_variadics: bool = False  # `*args` and `**kwargs` are the fields `args` and `kwargs`.
    gives_batches_a_request: bool = False  # And a response. Neither is any caller's.
    has_service_object: bool = False  # The class has its attributes, and passes for a `Service`.
    passes_context_variables: bool = False  # From middleware to the method.
    hides_pending_tasks: bool = False  # They have the status `in_progress`.
    hides_import_errors: bool = False  # In `with importing():`, outside a server.
    reads_model_aliases: bool = False  # From the build settings, also when source is served.
    reads_args_only_for_folder: bool = False  # A target that is a module gets no `args` from them.
    reserves_is_ready: bool = False  # On a dependency with no class, it is no API method.
    accepts_invalid_tasks: bool = False  # They fail when they run, and `get` has the 400.
    shows_server_header: bool = False  # To middleware, which can then remove it.


BENTOML = Conventions._make(True for _ in Conventions._fields)

_current = Conventions()


def conventions() -> Conventions:
    return _current


def adopt_conventions(chosen: Conventions) -> None:
    global _current
    _current = chosen
