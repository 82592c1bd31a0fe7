"""The weight-transfer backend "repliq", which vLLM finds by this package's entry point."""


def register() -> None:
    """vLLM calls this in each of its processes. Nothing more is imported unless it is chosen."""
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory

    WeightTransferEngineFactory.register_engine("repliq", "repliq._vllm_engine", "RepliqEngine")
