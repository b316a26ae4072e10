"""Define what goes into an engine and what comes out. All of it is plain JSON, and none of it needs torch.

Import the tasks from `tasks`, and everything else from here.
"""
# ruff: noqa: F401

from .input import IMAGE_MARK, NO_THINKING, Input, Span
from .request import Request, Scheduling, adopt_pooling, stated_fields
from .result import (
    LOWEST_LOGPROB,
    Choice,
    Classification,
    OverWorkersLimit,
    PromptLogprobs,
    RankedToken,
    Refusal,
    Result,
    RowError,
    Score,
    Token,
    ToolCall,
    numbers_of,
    packed,
)
from .sampling import Sampling
