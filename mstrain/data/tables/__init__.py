"""Tables as samples. Every module here but `source` and `raw_inputs` imports pyarrow."""

import os

# Arrow's own allocator reserves a gigabyte of addresses, which a job's `ulimit -v` counts.
os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
