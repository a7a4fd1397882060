from parerm._data.clusters import clusterings as clusterings  # FORWARD
from parerm._data.clusters import with_each_clustering as with_each_clustering  # FORWARD
