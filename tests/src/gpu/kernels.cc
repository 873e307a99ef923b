/* Runs kernels for the stand-in. Those that a module names are linked in, from their own source. */
#include "cuda_runtime.h"

#include <algorithm>
#include <array>
#include <dlfcn.h>
#include <memory>
#include <string>
#include <tuple>
#include <ucontext.h>
#include <vector>

#include "../../../apps/src/bench/suites/cuda/kernels.cu"
#include "../../../runtime/cuda/kernels/library.cu"

thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {
enum { STACK = 32 << 10, MOST_ARGUMENTS = 8 };

struct Grid {
  unsigned blocks, threads;
  std::function<void()> body;
};

struct Fibre {
  ucontext_t context;
  std::unique_ptr<char[]> stack;
  bool is_running;
};

thread_local const Grid *grid;
thread_local std::vector<Fibre> fibres;
thread_local ucontext_t scheduler;

void run_thread() { grid->body(), fibres[threadIdx.x].is_running = false; }

void run_block() {
  for (Fibre &fibre : fibres) {
    if (!fibre.stack) fibre.stack.reset(new char[STACK]), getcontext(&fibre.context);
    fibre.context.uc_stack = {fibre.stack.get(), 0, STACK};
    fibre.context.uc_link = &scheduler;
    makecontext(&fibre.context, run_thread, 0);
    fibre.is_running = true;
  }
  while (std::any_of(fibres.begin(), fibres.end(), [](Fibre &it) { return it.is_running; }))
    for (threadIdx.x = 0; threadIdx.x < grid->threads; threadIdx.x++)
      if (fibres[threadIdx.x].is_running) swapcontext(&scheduler, &fibres[threadIdx.x].context);
}

void run_grid(void *argument) {
  grid = (Grid *)argument;
  gridDim = {grid->blocks, 1, 1}, blockDim = {grid->threads, 1, 1};
  fibres.clear(), fibres.resize(grid->threads);
  for (blockIdx.x = 0; blockIdx.x < grid->blocks; blockIdx.x++) run_block();
}

struct Function {
  void (*body)(long, long, long, long, long, long, long, long);
  size_t arguments;
};
} // namespace

void __syncthreads() { swapcontext(&fibres[threadIdx.x].context, &scheduler); }

int launch_grid(unsigned blocks, unsigned threads, cudaStream_t stream, std::function<void()> body) {
  /* It is never freed, since a graph may hold it. */
  return stand_in_launch(stream, run_grid, new Grid{blocks, threads, body});
}

extern "C" int cuModuleLoadData(std::string **module, const char *ptx) {
  return *module = new std::string(ptx), stand_in_load();
}

extern "C" int cuModuleGetFunction(Function **function, std::string *module, const char *name) {
  void *body = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
  const size_t start = module->find(std::string(".entry ") + name + "(");
  if (!body || start == module->npos) return 500;
  const std::string head = module->substr(start, module->find(')', start) - start);
  const size_t commas = std::count(head.begin(), head.end(), ',');
  return *function = new Function{decltype(Function::body)(body), commas + 1}, 0;
}

extern "C" int cuLaunchKernel(Function *function, unsigned blocks, unsigned, unsigned, unsigned threads,
                              unsigned, unsigned, unsigned, cudaStream_t stream, long **pointers, void *) {
  std::array<long, MOST_ARGUMENTS> arguments = {};
  for (size_t i = 0; i < function->arguments; i++) arguments.at(i) = *pointers[i];
  return launch_grid(blocks, threads, stream, [=] { std::apply(function->body, arguments); });
}
