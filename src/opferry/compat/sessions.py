"""The inside of ``onnxruntime.InferenceSession``."""

from collections.abc import Collection
from typing import Any

import onnxruntime


class SteadySession(onnxruntime.InferenceSession):
    """ONNX Runtime forgets the disabled optimisers whenever it changes providers. This does not."""

    disabled_optimizers: Collection[str] = ()

    def _create_inference_session(self, providers: Any, provider_options: Any, *_: Any) -> None:
        super()._create_inference_session(providers, provider_options, self.disabled_optimizers)
