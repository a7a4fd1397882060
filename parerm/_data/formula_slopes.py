from parerm._data.differentiation import is_smooth_in as is_smooth_in  # FORWARD
from parerm._data.differentiation import jumps_in as jumps_in  # FORWARD
from parerm._data.differentiation import slopes_of as slopes_of  # FORWARD
