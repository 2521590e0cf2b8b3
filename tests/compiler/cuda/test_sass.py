"""The benchmark that follows a thread through machine code."""

import pytest

from benchmarks import sass

LISTING = """
.text.model_kernel0:
        /*0000*/                   S2R R0, SR_CTAID.X ;
        /*0010*/                   HFMA2.MMA R1, -RZ, RZ, 0, 1.78813934326171875e-07 ;
        /*0020*/                   LEA R0, R0, R1, 0x1 ;
.L_x_0:
        /*0030*/                   LOP3.LUT P1, RZ, R0, 0x1, RZ, 0xc0, !PT ;
        /*0040*/               @P1 LDG.E.128 R4, desc[UR4][R2.64] ;
        /*0050*/                   IMMA.16832.S8.S8 R8, R4.ROW, R6.COL, R8 ;
        /*0060*/                   IADD3 R0, R0, -0x1, RZ ;
        /*0070*/                   ISETP.GT.AND P0, PT, R0, RZ, PT ;
        /*0080*/               @P0 BRA `(.L_x_0) ;
        /*0090*/                   FCHK P0, R8, R9 ;
        /*00a0*/              @!P0 BRA `(.L_x_1) ;
        /*00b0*/                   CALL.REL.NOINC `($divide) ;
.L_x_1:
        /*00c0*/                   STG.E.U8 desc[UR4][R2.64], R8 ;
        /*00d0*/                   EXIT ;
"""


def test_a_loop_is_counted_for_each_turn_and_a_slow_path_never():
    trace = sass.follow(sass.parse(LISTING)["model_kernel0"], block=2)
    assert (trace.ops["IMMA"], trace.ops["CALL"], trace.ops.total()) == (7, 0, 3 + 7 * 6 + 4)
    assert trace.global_bytes == 4 * 16 + 1


def test_a_loop_of_unknown_length_is_refused():
    with pytest.raises(ValueError, match="Fix all shapes"):
        sass.follow(sass.parse(LISTING.replace("R4, desc", "R0, desc"))["model_kernel0"], block=2)
