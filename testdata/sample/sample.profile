v1
# `restitch dump testdata/sample/sample --function chain_length` shows these blocks.
f chain_length
# 3n + 1 is always even, so give the odd step (6) its own copies of the test (2) and the halving (3).
p 6 2 3
c 0 2 4 6 2.1 3.1 3 8
# Block 5 reports an overflow. It is not listed, so it goes to chain_length.cold.
