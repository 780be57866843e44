"""Counts the words in each text, and finds the longest."""

import json
import re

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.word = re.compile(config["parameters"]["word_pattern"]["string_value"])
        count = pb_utils.get_output_config_by_name(config, "count")
        self.count_dtype = pb_utils.triton_string_to_numpy(count["data_type"])

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        texts = pb_utils.get_input_tensor_by_name(request, "text").as_numpy()
        given = pb_utils.get_input_tensor_by_name(request, "min_length")
        min_lengths = np.ones(len(texts)) if given is None else given.as_numpy()
        if (min_lengths < 1).any():
            code = pb_utils.TritonError.INVALID_ARG
            error = pb_utils.TritonError("min_length must be at least 1", code)
            return pb_utils.InferenceResponse(error=error)
        words = [
            [
                word
                for word in self.word.findall(text.decode(errors="replace"))
                if len(word) >= least
            ]
            for text, least in zip(texts, min_lengths, strict=True)
        ]
        counts = np.array([len(each) for each in words], self.count_dtype)
        longest = np.array([max(each, key=len, default="").encode() for each in words], object)
        return pb_utils.InferenceResponse(
            output_tensors=[pb_utils.Tensor("count", counts), pb_utils.Tensor("longest", longest)]
        )
