// Follows a kernel's source: calls its ENTRY with arguments packed as for the driver.
#pragma once

namespace emulator {

template <typename T>
__attribute__((no_sanitize("thread", "alignment"))) T unpack(void** arguments, int index) {
  alignas(alignof(T)) unsigned char copy[sizeof(T)];
  memcpy(copy, arguments[index], sizeof(T));
  return *(T*)copy;
}

template <int...> struct Indices {};

template <typename... Parameters, int... INDEX>
void call(void (*kernel)(Parameters...), void** arguments, Indices<INDEX...>) {
  kernel(unpack<Parameters>(arguments, INDEX)...);
}

template <typename... Parameters>
void call(void (*kernel)(Parameters...), void** arguments) {
  call(kernel, arguments, Indices<__integer_pack(int(sizeof...(Parameters)))...>());
}

template <typename... Parameters>
const int* sizes(void (*)(Parameters...)) {
  static const int bytes[] = {sizeof(Parameters)..., 0};
  return bytes;
}

}  // namespace emulator

extern "C" {
void run_thread(void** arguments) { emulator::call(ENTRY, arguments); }
const int* parameter_bytes() { return emulator::sizes(ENTRY); }

// The thread-local block is allocated when first used.
void* touch_static_shared() {
  thread_local char anchor;
  return &anchor;
}
}
