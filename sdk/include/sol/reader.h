/* The half of a framework plugin that reads model files, in the client. It separates the weights from the structure,
 * which it returns as a program (docs/formats.md). Its file is sol_reader_NAME.so, for model files that end in
 * .NAME. */
#ifndef SOL_READER_H
#define SOL_READER_H

#include <sol/plugin.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Allocates host-owned memory for each of a program's stored tensors in turn. Returns null if out of memory. */
typedef struct SolStorage {
  size_t struct_size;
  void* context;
  void* (*allocate)(void* context, size_t bytes);
} SolStorage;

typedef struct SolReaderPlugin {
  SolPluginHeader header;
  /* `path` is where the model came from, or null. Several threads may call it. */
  SolStatus (*read)(SolBytes model, const char* path, const SolStorage* storage, const SolSink* program);
} SolReaderPlugin;

SOL_EXPORT const SolReaderPlugin* sol_reader_plugin(void);

#ifdef __cplusplus
}
#endif

#endif
