"""The click head as a CUDA graph. Launched from Python, its many small kernels take longer to start than to run."""

from functools import partial

from torch import Tensor

from trt_wrapper.fusion.cuda_graph import CudaGraph

from .click_head import ClickHead
from .click_prompt import padded

TOKENS = 8
"""The longest prompt that the graph takes, which has six points. Each further token would slow every click."""


class ClickGraph:
    """Replays `ClickHead.predict` for embeddings like the example, and for prompts of up to `TOKENS` tokens."""

    def __init__(self, head: ClickHead, embedding: Tensor, prompt: Tensor) -> None:
        self._embedding = embedding.clone()
        self._prompt = padded(prompt, TOKENS).to(embedding.device)
        predict = partial(head.predict, self._embedding, self._prompt)
        predict()  # Libraries load on their first call, which a graph cannot hold.
        self._graph = CudaGraph(predict)

    def predict(self, embedding: Tensor, prompt: Tensor) -> Tensor:
        self._prompt.copy_(padded(prompt, TOKENS), non_blocking=True)
        self._embedding.copy_(embedding)
        return self._graph().clone()
