"""Triton's own client, pointed at a test's server."""

import numpy as np
import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype


def connect(server, module=triton, **options):
    return module.InferenceServerClient(server.url.removeprefix("http://"), **options)


def as_inputs(arrays, is_binary=True):
    inputs = []
    for name, values in arrays.items():
        array = np.asarray(values)
        array = array.astype(object) if array.dtype.kind in "US" else array
        inputs.append(triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array, binary_data=is_binary)
    return inputs


def as_lists(result):
    """Every output of a reply, with strings as text."""
    outputs = {}
    for output in result.get_response()["outputs"]:
        array = result.as_numpy(output["name"])
        if output["datatype"] == "BYTES":
            texts = [each.decode() if isinstance(each, bytes) else each for each in array.flat]
            array = np.array(texts, object).reshape(array.shape)
        outputs[output["name"]] = array.tolist()
    return outputs


def infer(client, model, arrays, is_binary=True, **options):
    return as_lists(client.infer(model, as_inputs(arrays, is_binary), **options))
