"""The names of the variables that set batching, workers and the timeout."""

from sageserve.config.settings import variables

MODEL_SERVER_BATCH_SIZE = variables()["batch_size"].name
MODEL_SERVER_MAX_BATCH_DELAY = variables()["max_batch_delay"].name
MODEL_SERVER_MIN_WORKERS = variables()["min_workers"].name
MODEL_SERVER_MAX_WORKERS = variables()["max_workers"].name
MODEL_SERVER_RESPONSE_TIMEOUT = variables()["response_timeout"].name
