/* llama_cpp MODEL.gguf LENGTH: reads texts of LENGTH int32 tokens, and writes every position's logits as float32. */
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
  if (argc != 3) return 2;
  int length = atoi(argv[2]);
  ggml_backend_load_all();
  llama_backend_init();
  struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
  if (!model) return 1;
  struct llama_context_params options = llama_context_default_params();
  options.n_ctx = options.n_batch = length;
  options.n_threads = options.n_threads_batch = 1;
  struct llama_context *context = llama_init_from_model(model, options);
  if (!context) return 1;

  struct llama_batch text = llama_batch_init(length, 0, 1);
  for (text.n_tokens = 0; text.n_tokens < length; text.n_tokens++) {
    int place = text.n_tokens;
    text.pos[place] = place;
    text.n_seq_id[place] = text.logits[place] = 1;
    text.seq_id[place][0] = 0;
  }
  size_t words = llama_vocab_n_tokens(llama_model_get_vocab(model));
  while (fread(text.token, sizeof *text.token, length, stdin) == (size_t)length) {
    llama_memory_clear(llama_get_memory(context), true);
    if (llama_decode(context, text)) return 1;
    fwrite(llama_get_logits(context), sizeof(float), words * length, stdout);
  }
  return 0;
}
