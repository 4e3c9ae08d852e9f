/* The half of a framework plugin that reads model files, in the client. It parts the weights from the structure, which
 * it gives as a flow: see docs/formats.md. Its file is sol_reader_NAME.so, for models whose names end in .NAME.
 */
#ifndef SOL_READER_H
#define SOL_READER_H

#include <sol/plugin.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Gives the memory for each of a flow's stored tensors in turn, or null if there is too little. The host owns it. */
typedef struct SolStorage {
  size_t struct_size;
  void* context;
  void* (*allocate)(void* context, size_t bytes);
} SolStorage;

typedef struct SolReaderPlugin {
  SolPluginHeader header;
  /* `path` is where the model came from, or null. Several threads may call it. */
  SolStatus (*read)(SolBytes model, const char* path, const SolStorage* storage, const SolSink* flow);
} SolReaderPlugin;

SOL_EXPORT const SolReaderPlugin* sol_reader_plugin(void);

#ifdef __cplusplus
}
#endif

#endif
