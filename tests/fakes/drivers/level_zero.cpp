// A driver for the real Level Zero loader. It gives SPIR-V to PoCL, through the loader that the file `opencl` links to.
#include <level_zero/ze_ddi.h>
#include <level_zero/zes_ddi.h>
#include <level_zero/zet_ddi.h>

#include <bit>
#include <numeric>

#include "tests/fakes/drivers/fake_gpus.h"
#include "tests/fakes/drivers/pocl.h"

using namespace sol;
using namespace sol::testing;

namespace {

// Not the first, which only copies.
constexpr uint32_t kComputeGroup = 1;
constexpr std::string_view kNative = "native";

struct Module {
  std::string code;
  Function* function;
  SpirvKernel spirv;
  void* context;
  int kernels = 0;
};

struct Kernel {
  Module* module;
  uint32_t threads = 0;
  std::vector<std::string> arguments;
};

struct List {
  int card;
  void* context;
  std::vector<std::function<void(Stream&)>> commands;
  bool ordered = true;  // Whether a barrier has followed the last command.
  bool closed = false;
  Stream* running = nullptr;
};

FakeGpus& intel() {
  static auto* const gpus = new FakeGpus("ZE_AFFINITY_MASK");
  return *gpus;
}

std::map<const char*, std::string>& hostMemory() {
  static auto* const all = new std::map<const char*, std::string>;
  return *all;
}

bool isOnHost(const void* address) {
  const auto after = hostMemory().upper_bound(static_cast<const char*>(address));
  return after != hostMemory().begin() && address < std::prev(after)->first + std::prev(after)->second.size();
}

ze_result_t serve(const std::function<void()>& body) {
  return intel().serve<ze_result_t>(
      {ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY, ZE_RESULT_ERROR_DEVICE_LOST, ZE_RESULT_ERROR_INVALID_NATIVE_BINARY}, body);
}

// The handle of a device is its GPU's number, plus one.
int cardOf(ze_device_handle_t device) { return static_cast<int>(std::bit_cast<int64_t>(device) - 1); }

template <class Object>
Object& as(void* handle) {
  return *static_cast<Object*>(handle);
}

template <class Handle>
ze_result_t give(Handle* place, void* object) {
  *place = static_cast<Handle>(object);
  return ZE_RESULT_SUCCESS;
}

List& idle(void* handle) {
  List& list = as<List>(handle);
  require(list.running == nullptr || list.running->work.empty(), "a command list is changed while it runs");
  list.running = nullptr;
  return list;
}

void append(void* handle, std::function<void(Stream&)> command) {
  List& list = idle(handle);
  require(!list.closed, "a command list is closed");
  require(std::exchange(list.ordered, false), "a command may run beside the one before it");
  list.commands.push_back(std::move(command));
}

void launch(Stream& stream, const Kernel& kernel, ze_group_count_t grid) {
  const std::string parameters = std::accumulate(kernel.arguments.begin(), kernel.arguments.end(), std::string());
  intel().launch(stream, {kernel.module->function,
                          {grid.groupCountX, grid.groupCountY, grid.groupCountZ},
                          {kernel.threads, 1, 1},
                          parameters});
  if (kernel.module->spirv)
    stream.work.emplace_back(
        [=] { kernel.module->spirv(kernel.arguments, {grid.groupCountX, grid.groupCountY}, kernel.threads); });
}

}  // namespace

ze_result_t zeGetGlobalProcAddrTable(ze_api_version_t /*version*/, ze_global_dditable_t* table) {
  table->pfnInit = [](ze_init_flags_t) {
    return intel().visible().empty() ? ZE_RESULT_ERROR_UNINITIALIZED : ZE_RESULT_SUCCESS;
  };
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetDriverProcAddrTable(ze_api_version_t /*version*/, ze_driver_dditable_t* table) {
  table->pfnGet = [](uint32_t* count, ze_driver_handle_t* drivers) {
    *count = 1;
    return drivers == nullptr ? ZE_RESULT_SUCCESS : give(drivers, &intel());
  };
  table->pfnGetProperties = [](ze_driver_handle_t, ze_driver_properties_t* about) {
    return serve([&] { about->driverVersion = 1; });
  };
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetDeviceProcAddrTable(ze_api_version_t /*version*/, ze_device_dditable_t* table) {
  table->pfnGet = [](ze_driver_handle_t, uint32_t* count, ze_device_handle_t* devices) {
    *count = intel().visible().size();
    for (uint32_t i = 0; devices != nullptr && i < *count; ++i)
      devices[i] = std::bit_cast<ze_device_handle_t>(int64_t{intel().visible()[i]} + 1);
    return ZE_RESULT_SUCCESS;
  };
  table->pfnGetProperties = [](ze_device_handle_t device, ze_device_properties_t* about) {
    return serve([&] {
      require(about->stype == ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES, "a struct does not name its type");
      *about = {.stype = about->stype,
                .type = ZE_DEVICE_TYPE_GPU,
                .vendorId = 0x8086,
                .uuid = {{0xca, 0x4d, static_cast<uint8_t>(cardOf(device))}}};
      std::snprintf(std::data(about->name), sizeof about->name, "Test %s",
                    intel().architecture(cardOf(device)).c_str());
    });
  };
  table->pfnGetComputeProperties = [](ze_device_handle_t, ze_device_compute_properties_t* most) {
    return serve([&] {
      *most = {most->stype, nullptr, 1024, 1024, 1024, 1024, UINT32_MAX, UINT32_MAX, UINT32_MAX, 65536, 2, {16, 32}};
    });
  };
  table->pfnGetModuleProperties = [](ze_device_handle_t device, ze_device_module_properties_t* about) {
    return serve([&] {
      about->spirvVersionSupported = ZE_MAKE_VERSION(1U, 2U);
      about->flags =
          ZE_DEVICE_MODULE_FLAG_FP16 | (intel().architecture(cardOf(device)) == "pvc" ? ZE_DEVICE_MODULE_FLAG_FP64 : 0);
    });
  };
  table->pfnGetCommandQueueGroupProperties = [](ze_device_handle_t, uint32_t* count,
                                                ze_command_queue_group_properties_t* groups) {
    *count = kComputeGroup + 1;
    if (groups != nullptr) groups[kComputeGroup].flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE;
    return ZE_RESULT_SUCCESS;
  };
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetContextProcAddrTable(ze_api_version_t /*version*/, ze_context_dditable_t* table) {
  table->pfnCreate = [](ze_driver_handle_t, const ze_context_desc_t*, ze_context_handle_t* context) {
    static int made = 0;
    return give(context, new int(made++));
  };
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetMemProcAddrTable(ze_api_version_t /*version*/, ze_mem_dditable_t* table) {
  table->pfnAllocDevice = [](ze_context_handle_t, const ze_device_mem_alloc_desc_t*, size_t bytes, size_t,
                             ze_device_handle_t device, void** memory) {
    return serve([&] { *memory = intel().allocate(cardOf(device), bytes); });
  };
  table->pfnAllocHost = [](ze_context_handle_t, const ze_host_mem_alloc_desc_t*, size_t bytes, size_t, void** memory) {
    return serve([&] {
      std::string room(bytes, '\0');
      *memory = room.data();
      hostMemory().emplace(static_cast<char*>(*memory), std::move(room));
    });
  };
  table->pfnFree = [](ze_context_handle_t, void* memory) {
    return serve([&] {
      if (hostMemory().erase(static_cast<char*>(memory)) == 0) intel().release(memory);
    });
  };
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetCommandQueueProcAddrTable(ze_api_version_t /*version*/, ze_command_queue_dditable_t* table) {
  table->pfnCreate = [](ze_context_handle_t, ze_device_handle_t device, const ze_command_queue_desc_t* wanted,
                        ze_command_queue_handle_t* queue) {
    return serve([&] {
      require(wanted->ordinal == kComputeGroup, "a queue cannot run kernels");
      give(queue, intel().openStream(cardOf(device)));
      intel().note(fmt::format("opens {}", cardOf(device)));
    });
  };
  table->pfnDestroy = [](ze_command_queue_handle_t queue) {
    return serve([&] {
      require(as<Stream>(queue).work.empty(), "a queue is destroyed while it runs");
      intel().closeStream(&as<Stream>(queue));
    });
  };
  table->pfnExecuteCommandLists = [](ze_command_queue_handle_t queue, uint32_t count, ze_command_list_handle_t* lists,
                                     ze_fence_handle_t) {
    return serve([&] {
      List& list = idle(*lists);
      require(count == 1 && list.closed, "a command list is run before it is closed");
      list.running = &intel().streamOf(queue, list.card);
      for (const auto& command : list.commands) command(*list.running);
    });
  };
  table->pfnSynchronize = [](ze_command_queue_handle_t queue, uint64_t) {
    return serve([&] { intel().synchronize(as<Stream>(queue)); });
  };
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetCommandListProcAddrTable(ze_api_version_t /*version*/, ze_command_list_dditable_t* table) {
  table->pfnCreate = [](ze_context_handle_t context, ze_device_handle_t device, const ze_command_list_desc_t* wanted,
                        ze_command_list_handle_t* list) {
    return serve([&] {
      require(wanted->commandQueueGroupOrdinal == kComputeGroup, "a command list cannot run kernels");
      give(list, new List{cardOf(device), context});
    });
  };
  table->pfnDestroy = [](ze_command_list_handle_t list) { return serve([&] { delete &idle(list); }); };
  table->pfnClose = [](ze_command_list_handle_t list) { return serve([&] { idle(list).closed = true; }); };
  table->pfnReset = [](ze_command_list_handle_t list) {
    return serve([&] { idle(list) = {as<List>(list).card, as<List>(list).context}; });
  };
  table->pfnAppendBarrier = [](ze_command_list_handle_t list, ze_event_handle_t, uint32_t, ze_event_handle_t*) {
    return serve([&] { idle(list).ordered = true; });
  };
  table->pfnAppendMemoryCopy = [](ze_command_list_handle_t list, void* to, const void* from, size_t bytes,
                                  ze_event_handle_t, uint32_t, ze_event_handle_t*) {
    return serve([&] {
      append(list, [=](Stream& stream) { intel().copy(stream, to, from, bytes, !isOnHost(to), !isOnHost(from)); });
    });
  };
  table->pfnAppendLaunchKernel = [](ze_command_list_handle_t list, ze_kernel_handle_t kernel,
                                    const ze_group_count_t* grid, ze_event_handle_t, uint32_t, ze_event_handle_t*) {
    return serve([&] {
      require(as<Kernel>(kernel).module->context == as<List>(list).context, "a kernel is of another context");
      intel().note(fmt::format("launches in context {}", as<int>(as<List>(list).context)));
      append(list, [own = as<Kernel>(kernel), grid = *grid](Stream& stream) { launch(stream, own, grid); });
    });
  };
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetModuleProcAddrTable(ze_api_version_t /*version*/, ze_module_dditable_t* table) {
  table->pfnCreate = [](ze_context_handle_t context, ze_device_handle_t device, const ze_module_desc_t* wanted,
                        ze_module_handle_t* module, ze_module_build_log_handle_t*) {
    return serve([&] {
      std::string code(reinterpret_cast<const char*>(wanted->pInputModule), wanted->inputSize);
      const bool native = wanted->format == ZE_MODULE_FORMAT_NATIVE;
      require(native == code.starts_with(kNative), "a module is not in its format");
      if (native) code.erase(0, kNative.size());
      intel().note(native ? "loads binary" : "builds");
      Function* const function = intel().load(cardOf(device), EmulatedKernel::load(code.data()));
      give(module,
           new Module{code, function,
                      function->emulated ? SpirvKernel() : buildWithPocl(intel().folder / "opencl", code), context});
    });
  };
  table->pfnGetNativeBinary = [](ze_module_handle_t module, size_t* bytes, uint8_t* binary) {
    const std::string all = std::string(kNative) + as<Module>(module).code;
    *bytes = all.size();
    if (binary != nullptr) std::ranges::copy(all, binary);
    return ZE_RESULT_SUCCESS;
  };
  table->pfnDestroy = [](ze_module_handle_t module) {
    return serve([&] {
      require(as<Module>(module).kernels == 0, "a module is destroyed before its kernels");
      intel().unload(as<Module>(module).function);
      delete &as<Module>(module);
    });
  };
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetKernelProcAddrTable(ze_api_version_t /*version*/, ze_kernel_dditable_t* table) {
  table->pfnCreate = [](ze_module_handle_t module, const ze_kernel_desc_t*, ze_kernel_handle_t* kernel) {
    ++as<Module>(module).kernels;
    return give(kernel, new Kernel{&as<Module>(module)});
  };
  table->pfnDestroy = [](ze_kernel_handle_t kernel) {
    return serve([&] {
      --as<Kernel>(kernel).module->kernels;
      delete &as<Kernel>(kernel);
    });
  };
  table->pfnSetGroupSize = [](ze_kernel_handle_t kernel, uint32_t x, uint32_t y, uint32_t z) {
    return serve([&] { as<Kernel>(kernel).threads = x * y * z; });
  };
  table->pfnSetArgumentValue = [](ze_kernel_handle_t kernel, uint32_t position, size_t bytes, const void* value) {
    std::vector<std::string>& arguments = as<Kernel>(kernel).arguments;
    arguments.resize(std::max<size_t>(arguments.size(), position + 1));
    arguments[position].assign(static_cast<const char*>(value), bytes);
    return ZE_RESULT_SUCCESS;
  };
  return ZE_RESULT_SUCCESS;
}

// The loader wants these to succeed, and SOL calls nothing in them.
#define SOL_EMPTY(family, Name, name)                                                             \
  ze_result_t family##Get##Name##ProcAddrTable(ze_api_version_t, family##_##name##_dditable_t*) { \
    return ZE_RESULT_SUCCESS;                                                                     \
  }
// clang-format off
SOL_EMPTY(ze, Event, event) SOL_EMPTY(ze, EventPool, event_pool) SOL_EMPTY(ze, Fence, fence) SOL_EMPTY(ze, Image, image)
SOL_EMPTY(ze, ModuleBuildLog, module_build_log) SOL_EMPTY(ze, PhysicalMem, physical_mem) SOL_EMPTY(ze, Sampler, sampler)
SOL_EMPTY(ze, VirtualMem, virtual_mem) SOL_EMPTY(zes, Device, device) SOL_EMPTY(zes, Diagnostics, diagnostics)
SOL_EMPTY(zes, Driver, driver) SOL_EMPTY(zes, Engine, engine) SOL_EMPTY(zes, FabricPort, fabric_port)
SOL_EMPTY(zes, Fan, fan) SOL_EMPTY(zes, Firmware, firmware) SOL_EMPTY(zes, Frequency, frequency) SOL_EMPTY(zes, Led, led)
SOL_EMPTY(zes, Memory, memory) SOL_EMPTY(zes, PerformanceFactor, performance_factor) SOL_EMPTY(zes, Power, power)
SOL_EMPTY(zes, Psu, psu) SOL_EMPTY(zes, Ras, ras) SOL_EMPTY(zes, Scheduler, scheduler) SOL_EMPTY(zes, Standby, standby)
SOL_EMPTY(zes, Temperature, temperature) SOL_EMPTY(zet, CommandList, command_list) SOL_EMPTY(zet, Context, context)
SOL_EMPTY(zet, Debug, debug) SOL_EMPTY(zet, Device, device) SOL_EMPTY(zet, Kernel, kernel) SOL_EMPTY(zet, Metric, metric)
SOL_EMPTY(zet, MetricGroup, metric_group) SOL_EMPTY(zet, MetricQuery, metric_query) SOL_EMPTY(zet, Module, module)
SOL_EMPTY(zet, MetricQueryPool, metric_query_pool) SOL_EMPTY(zet, MetricStreamer, metric_streamer)
SOL_EMPTY(zet, TracerExp, tracer_exp)
    // clang-format on
