from parerm._storage.file import opened_share as opened_share  # FORWARD
from parerm._storage.file import write_share as write_share  # FORWARD
