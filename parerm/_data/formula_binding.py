from parerm._data.source import bind as bind  # FORWARD
from parerm._data.source import target_argument as target_argument  # FORWARD
