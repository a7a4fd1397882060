from parerm._data.survey import checksum as checksum  # FORWARD
