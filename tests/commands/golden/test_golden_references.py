import pytest
from helpers import write

import abreast


@pytest.mark.full
def test_a_series_is_compared_with_an_array_by_its_values():
    benchmark = """
        import abreast, numpy as np, pandas as pd

        @abreast.benchmark(params={"series": ["result", "reference"], "offset": [0, 1]})
        def total(series, offset):
            functions = [lambda x: pd.Series(x).cumsum() + offset, np.cumsum]
            function, reference = functions if series == "result" else functions[::-1]
            return abreast.Work(function, args=(np.arange(5.0),), reference=reference)
    """
    write(".", {"bench_it.py": benchmark})
    assert [row["golden"] for row in abreast.record_goldens().rows] == ["recorded", "refused"] * 2
