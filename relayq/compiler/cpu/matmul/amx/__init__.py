"""Convolution and dense on AMX, whose eight tile registers each hold a matrix of up to 16 rows."""
