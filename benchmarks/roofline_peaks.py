"""The measured peak of float32 arithmetic, beside the best of numpy, which a tuned kernel can beat.

python benchmarks/roofline_peaks.py
"""

from abreast.worker import peaks

print(f"The peak is {peaks.measure(('cpu', 'float32'))['flops'] / 1e9:.0f} GFLOP/s.")
print(f"numpy's matrix product reaches {peaks._matrix_product_flops('float32') / 1e9:.0f} GFLOP/s.")
