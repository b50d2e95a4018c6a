import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from spillway.protocol.arithmetic import divided


@given(st.lists(st.integers(-(2**63), 2**63 - 1)), st.integers(1, 2**40))
@example([-(2**63), -1, 0, 2**63 - 1], 7)
def test_any_row_id_is_divided_as_python_divides_it(values, divisor):
    quotients, remainders = divided(np.array(values, np.int64), divisor)
    assert list(zip(quotients.tolist(), remainders.tolist(), strict=True)) == [divmod(one, divisor) for one in values]
