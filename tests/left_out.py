"""What a run of the whole suite, or of all of tests/gpu, leaves out unless it has --everything.

Each pattern is searched for in a test's id.
"""

LONG = [
    r"test_notebook\[[^5]",
    r"test_open_dimensions_take_flags",
    r"test_mypy_catches",
    r"test_external_weights_are_held_once",
    r"runs_through_to_its_boxes\[no dataset",
    r"test_the_last_layers_accumulated_error.*(simulation|partition_conversions|classifier)",
    r"test_symbolic_dimensions\[(no dataset|calibrated-batch)",
    r"test_a_binary_op_takes_any.*(subtract|no dataset-multiply)",
    r"test_no_dataset\[1\]",
    r"test_tvm_alone_computes_the_same\[options[12]",
    r"test_to_onnx.py::test_(random_graphs\[([3-9]|10)\]|other_options\[(?!integer_only))",
    # Running and shipping
    r"test_a_stored_module_is_exact_without",
    r"test_a_library_needs_no_relayq",
    r"library_here_and_over_rpc\[vm",
    r"test_a_program_ends_though|dies_or_freezes\[19",
    r"test_each_kernels_weights_are_stored_once_and_come_back\[(?!this|avx2)",
    # CPU kernels
    r"test_targets_between_the_instruction",
    r"test_open_shapes_on_each\[(?!layers-avx512-vnni|products-i8mm)",
    r"test_each_instruction_set\[(fixed point|run-time ranges|movement|whole floats)-(?!avx2|i8mm|avx512-vnni)",
    r"test_each_instruction_set\[(grouped|fused epilogues)-(avx-vnni|sse2|sdot|neon-32)\]",
    r"test_each_instruction_set\[(?!products|dense in groups).*-sdot-32",
    r"test_each_kernel_case\[(fixed point|fused epilogues|grouped)",
    r"test_the_results_are_the_same\[samples",
    r"test_sizes_at_every_edge\[fused",
    # CUDA kernels
    r"test_int8_instructions_without_spills\[sm_90|test_each_tiling_without_spills",
    r"test_open_attention_and_decoding|test_resnet_50_takes",
    r"test_cases_of_its_own\[dp4a-(by|few)",
    r"test_each_spelling\[(groups_as_rows|as_torch_export_writes_it|padding)-80",
    r"fixed_shapes\[a warp|test_queries_and_keys_of_8_bits\[80|planted_fault\[80-an index",
]

# Left out on Relay too, since they test the same code on both TVMs.
ABOVE_THE_DIALECTS = [
    r"^tests/(accuracy/|calibration/|rules/test_(kinds|embeddings)|test_images|test_skips)",
    r"^tests/cli/(?!test_commands.py::test_the_main_job|.*data.npz\])",
    r"^tests/quantizer/test_(options|layer_options|user_reports)",
    r"^tests/runtime/test_(saving|pacing|cores|model_file|remote.py::test_an?_)",
    r"^tests/compiler/test_(batch_split|cpu_targets|memory|winograd|bands|amx.py::(?!.*itself))",
    r"^tests/decoding/(?!.*test_(four_bits|onnx_gets.*options0))",
    r"^tests/exporters/(?!.*test_(open_shapes|each_token.*open|ops_of_tvms))",
    r"^tests/compiler/dynamic_shapes/test_attention.py::(?!test_each_spelling)",
    r"test_deploying_commands|test_the_language_models_example|test_command_line_examples",
    r"test_nms_of_many_boxes|test_every_way_to_cut|test_ops_between_layers|test_recurrent_layers_are_int8.*LSTM",
    r"test_symbolic_dimensions\[calibrated|as_exporters_do\[calibrated",
    r"test_no_dataset\[|test_calibrated\[[3-9]|test_one_build_matches.*\[[3-9]",
    r"runs?_from_several_threads|test_any_number_of_threads|test_a_forked_child_can_import_and_run\[(?!1-2)",
    r"test_each_instruction_set\[(?!fused epilogues)|test_open_shapes_on_each|test_the_portable_kernel",
    r"test_sizes_at_every_edge\[(?!layers)",
    r"test_kernels_match_the_reference.*x86-64",
    r"test_external_weights",
]
