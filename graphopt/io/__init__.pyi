from .atomic import read_json as read_json
from .atomic import read_limited as read_limited
from .labels import in_order as in_order
from .results import check_writable as check_writable
from .results import save as save
from .series import read_series as read_series
from .stamps import time_zone as time_zone
from .tables import csv_bytes as csv_bytes
