"""The names that users may rely on for ever. Adding one here is a promise, and none may go."""

import importlib

import pytest

import corkserve
from corkserve import exceptions, io, validators

EXPORTS = {
    "corkserve": """
        AsyncHTTPClient AsyncServiceClient BatchContainer BatchPolicy Batched Context Cookie
        CorkDispatcher END_OF_STREAM Field IODescriptor Lengths Model Runnable Runner Service
        ServiceBase SyncHTTPClient SyncServiceClient Tag alias_bentoml api asgi_app bentos build
        call_options catboost client depends exceptions get_current_service gradio huggingface
        images importing io keras legacy lightgbm load metrics mlflow models monitor monitoring
        mount_asgi_app on_deployment on_shutdown on_startup onnx openai picklable_model pytorch
        register_container runner_service sequence_slot serve server_context service sklearn
        task torchscript transformers use_arguments validators xgboost""",
    "corkserve.bentos": "Bundle build build_bentofile delete export_bento get import_bento list",
    "corkserve.client": "AsyncClient AsyncHTTPClient Client HTTPClient SyncClient SyncHTTPClient",
    "corkserve.dispatcher": """
        Batch BatchPolicy CorkDispatcher DEFAULT_PRIORITY Decision Hold Refusal RefusalReason
        Release ReleaseReason Request Strategy Waiting plan_buckets""",
    "corkserve.exceptions": """
        BadInput BentoMLConfigException BentoMLException ConfigurationError CorkserveException
        DeadlineExceeded ImportServiceError InternalServerError InvalidArgument
        MissingDependencyException NotFound Overloaded RemoteException RowCountError
        ServiceUnavailable StateException UnprocessableEntity UnsupportedFeature WorkerLost""",
    "corkserve.gradio": "mount_gradio_app",
    "corkserve.huggingface": "Embedder LanguageModel Reranker",
    "corkserve.images": "Image PythonImage",
    "corkserve.io": """
        File IODescriptor Image JSON Multipart NumpyNdarray PandasDataFrame PandasSeries SSE
        Text""",
    "corkserve.legacy": "Runnable Runner Service runner_service",
    "corkserve.models": """
        BentoModel HuggingFaceModel Model ModelContext ModelOptions ModelSignature Tag create
        delete export_model get import_model list""",
    "corkserve.monitoring": "DefaultMonitor MonitorBase monitor",
    "corkserve.openai": "Finish chat completions embeddings rerank",
    "corkserve.validators": """
        ContentType DType DataframeSchema FileSchema PILImageEncoder Shape TensorSchema""",
    **{
        f"corkserve.{library}": "get load_model save_model"
        for library in (
            *("catboost", "keras", "lightgbm", "onnx", "picklable_model", "pytorch", "sklearn"),
            *("torchscript", "xgboost"),
        )
    },
    "corkserve.mlflow": "get import_model load_model",
    "corkserve.transformers": "get import_model load_model save_model",
}


@pytest.mark.parametrize("name", EXPORTS)
def test_a_module_exports_what_was_promised_and_no_more(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == EXPORTS[name].split()
    assert all(hasattr(module, each) for each in module.__all__)


@pytest.mark.parametrize(
    ("value", "attributes"),
    [
        (exceptions.Overloaded(), "error_code message reason retry_after_s"),
        (io.NumpyNdarray(), "from_sample mime_type sample"),
        (validators.TensorSchema(), "dtype format shape"),
        (
            corkserve.Service("s"),
            """add_asgi_middleware api apis asgi_app models mount_asgi_app mount_wsgi_app name
            on_deployment on_shutdown on_startup runners""",
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_object_shows_none_of_the_servers_workings(value, attributes):
    shown = set(dir(value)) - set(dir(Exception))
    assert sorted(name for name in shown if name[0] != "_") == attributes.split()
