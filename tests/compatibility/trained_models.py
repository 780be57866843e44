"""Trains a small model of each kind. As a script, saves those that are named with real BentoML.

Each trainer takes the package to save with, and returns what the unsaved model predicts.
"""

import os
import sys
import tempfile
import warnings

import numpy as np

FEATURES = np.random.default_rng(0).random((200, 3)).round(3)
TARGETS = FEATURES @ [1, 2, 3]
CLASSES = (TARGETS > 3).astype(int)
ROWS = FEATURES[:8]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "cork", "wine"]
TEXTS = ["good cork", "bad wine", "wine", "bad bad cork"]


def batched(method="predict"):
    return {"signatures": {method: {"batchable": True}}}


def xgboost_booster(package, name):
    import xgboost

    booster = xgboost.train({}, xgboost.DMatrix(FEATURES, TARGETS), 3)
    package.xgboost.save_model(name, booster, **batched())
    return booster.predict(xgboost.DMatrix(ROWS))


def xgboost_classifier(package, name):
    import xgboost

    model = xgboost.XGBClassifier(n_estimators=3).fit(FEATURES, CLASSES)
    package.xgboost.save_model(name, model, **batched("predict_proba"))
    return model.predict_proba(ROWS)


def lightgbm_classifier(package, name):
    import lightgbm

    model = lightgbm.LGBMClassifier(n_estimators=3, verbose=-1).fit(FEATURES, CLASSES)
    package.lightgbm.save_model(name, model, **batched())
    return model.booster_.predict(ROWS)


def catboost_classifier(package, name):
    import catboost

    model = catboost.CatBoostClassifier(5, silent=True, allow_writing_files=False)
    package.catboost.save_model(name, model.fit(FEATURES, CLASSES), **batched("predict_proba"))
    return model.predict_proba(ROWS)


def mlflow_sklearn(package, name):
    import mlflow.sklearn
    from sklearn.linear_model import LinearRegression

    model = LinearRegression().fit(FEATURES, TARGETS)
    with tempfile.TemporaryDirectory() as folder:
        options = {"serialization_format": "cloudpickle", "pip_requirements": []}
        mlflow.sklearn.save_model(model, f"{folder}/line", **options)
        package.mlflow.import_model(name, f"{folder}/line", **batched())
    return model.predict(ROWS)


def keras_custom_layer(package, name):
    import keras

    class Double(keras.layers.Layer):
        def call(self, rows):
            return 2 * rows

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2), Double()])
    model.compile("adam", "mse")
    model.fit(FEATURES[:32], FEATURES[:32, :2], verbose=0)
    package.keras.save_model(name, model, custom_objects={"Double": Double}, **batched())
    return model.predict(ROWS, verbose=0)


def bert(kind="BertForSequenceClassification"):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 16}
    config = transformers.BertConfig(
        vocab_size=len(WORDS), num_hidden_layers=1, num_attention_heads=1, **sizes
    )
    config.initializer_range = 1.0  # So that texts get scores that differ.
    return getattr(transformers, kind)(config).eval()


def tokenizer():
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/vocab.txt", "w") as file:
            file.write("\n".join(WORDS))
        return transformers.BertTokenizerFast.from_pretrained(folder)


def transformers_pipeline(package, name):
    import transformers

    pipeline = transformers.pipeline("text-classification", bert(), tokenizer=tokenizer())
    package.transformers.save_model(name, pipeline, **batched("__call__"))
    return [each["score"] for each in pipeline(TEXTS)]


def transformers_custom_pipeline(package, name):
    import transformers

    class Negated(transformers.TextClassificationPipeline):
        def postprocess(self, *args, **kwargs):
            return {"score": -super().postprocess(*args, **kwargs)["score"]}

    loader = transformers.AutoModelForSequenceClassification
    registry = transformers.pipelines.PIPELINE_REGISTRY
    registry.register_pipeline("negated", Negated, pt_model=loader)
    pipeline = transformers.pipeline("negated", bert(), tokenizer=tokenizer())
    package.transformers.save_model(name, pipeline)
    del registry.supported_tasks["negated"]  # A server has not registered it.
    return [each["score"] for each in pipeline(TEXTS)]


def transformers_tokenizer(package, name):
    package.transformers.save_model(name, tokenizer())
    return [2, 5, 7, 3]


def transformers_model(package, name):
    model = bert()
    package.transformers.save_model(name, model)
    return model(token_ids()).logits.detach()


def transformers_import(package, name):
    model = bert()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        package.transformers.import_model(name, folder)
    return model(token_ids()).logits.detach()


def token_ids():
    import torch

    return torch.tensor([[2, 5, 7, 3]])


def _rows(runner):
    return runner.runner_methods[0].run(ROWS)


def _scores(runner):
    return [each["score"] for each in runner.run(TEXTS)]


def _logits(runner):
    return runner.run(token_ids()).logits


# Each trainer, and how to get the same from a runner.
KINDS = {
    train.__name__: (train, predict)
    for train, predict in [
        (xgboost_booster, _rows),
        (xgboost_classifier, _rows),
        (lightgbm_classifier, _rows),
        (catboost_classifier, _rows),
        (mlflow_sklearn, _rows),
        (keras_custom_layer, _rows),
        (transformers_pipeline, _scores),
        (transformers_custom_pipeline, _scores),
        (transformers_tokenizer, lambda runner: runner.encode.run("good cork")),
        (transformers_model, _logits),
        (transformers_import, _logits),
    ]
}


def predictions(package, kind):
    """What the runner of the model named `kind` predicts."""
    runner = getattr(package, kind.partition("_")[0]).get(kind).to_runner()
    runner.init_local(quiet=True)
    return KINDS[kind][1](runner)


if __name__ == "__main__":
    import bentoml

    warnings.simplefilter("ignore")
    for kind in sys.argv[1:]:
        np.save(f"{kind}.npy", KINDS[kind][0](bentoml, kind))
        bentoml.models.export_model(kind, os.path.abspath(kind))
