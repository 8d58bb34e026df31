from .conformance import CHECKS as CHECKS
from .conformance import check_backend as check_backend
from .harness import Bench as Bench
from .harness import Result as Result
