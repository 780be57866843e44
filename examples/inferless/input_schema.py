INPUT_SCHEMA = {
    "prompt": {
        "datatype": "STRING",
        "required": True,
        "shape": [1],
        "example": ["Once upon a time"],
    },
    "max_new_tokens": {"datatype": "INT32", "required": False, "shape": [1], "example": [16]},
}
BATCH_SIZE = 4
BATCH_WINDOW = 50  # Milliseconds.
