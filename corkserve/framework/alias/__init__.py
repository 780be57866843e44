"""`import bentoml`, for source that was written for BentoML."""
