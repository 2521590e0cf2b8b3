"""Winograd's 3x3 convolution does up to four times fewer products, each of int16, and has exactly the same result.

Only bytes still fit in int16 once they are transformed. So int16 data is split into two planes, its low and its high
bytes, which are convolved apart. A patch is the outputs of one transform, and a row is one plane of one patch.
"""
