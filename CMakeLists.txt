cmake_minimum_required(VERSION 3.26)
project(jax_cudnn_ops LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# With ccache, builds in any folder and for any Python share the objects that do not use Python.
find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER env "CCACHE_BASEDIR=${CMAKE_SOURCE_DIR}" "${CCACHE}")
endif()

nanobind_add_module(_xla_ffi STABLE_ABI NB_SUPPRESS_WARNINGS
  xla_ffi/cudnn/ctc.cc
  xla_ffi/cudnn/graph.cc
  xla_ffi/cudnn/layers.cc
  xla_ffi/cudnn/rnn.cc
  xla_ffi/cudnn/tensor.cc
  xla_ffi/device/device.cc
  xla_ffi/device/libraries.cc
  xla_ffi/handler.cc
  xla_ffi/module.cc
  xla_ffi/nvrtc/compiler.cc
  xla_ffi/nvrtc/kernel.cc
  xla_ffi/plan/disk_cache.cc
  xla_ffi/plan/plan.cc
  xla_ffi/plan/plan_cache.cc
  xla_ffi/plan/program.cc
  xla_ffi/plan/replay.cc
  xla_ffi/plan/sample.cc
  xla_ffi/plan/trial.cc
  xla_ffi/plan/tuning.cc
  xla_ffi/plan/view.cc
)
target_include_directories(_xla_ffi PRIVATE xla_ffi)

# Adds a header folder of a build requirement. No CUDA toolkit is used, and nothing of CUDA is linked.
function(include_from_package package folder)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "from importlib.metadata import distribution; print(distribution('${package}').locate_file('${folder}'))"
    OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY
  )
  # The package lies in a new temporary folder for each build, which would defeat ccache.
  file(CREATE_LINK "${path}" "${CMAKE_BINARY_DIR}/${package}" SYMBOLIC)
  target_include_directories(_xla_ffi SYSTEM PRIVATE "${CMAKE_BINARY_DIR}/${package}")
endfunction()

include_from_package(jaxlib jaxlib/include)
include_from_package(nvidia-cudnn-frontend include)
include_from_package(nvidia-cudnn-jit-cu12 nvidia/cudnn_jit/include)
include_from_package(nvidia-cuda-runtime-cu12 nvidia/cuda_runtime/include)
include_from_package(nvidia-cuda-nvcc-cu12 nvidia/cuda_nvcc/include)
include_from_package(nvidia-cuda-cccl-cu12 nvidia/cuda_cccl/include)
include_from_package(nvidia-cuda-nvrtc-cu12 nvidia/cuda_nvrtc/include)

# A plan on disk holds only for the code that turned its description into a graph.
foreach(name errata.h graph.cc graph_nodes.h)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS xla_ffi/cudnn/${name})
  file(SHA256 "${CMAKE_SOURCE_DIR}/xla_ffi/cudnn/${name}" digest)
  string(SHA256 graph_digest "${graph_digest}${digest}")
endforeach()
set_source_files_properties(xla_ffi/cudnn/graph.cc PROPERTIES
  COMPILE_DEFINITIONS JCO_GRAPH_SOURCES_DIGEST="${graph_digest}"
)

target_compile_definitions(_xla_ffi PRIVATE NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING)
# cuDNN has deprecated the only routines that take float64.
target_compile_options(_xla_ffi PRIVATE -Wall -Wextra -Wno-deprecated-declarations)
find_package(Threads REQUIRED)
target_link_libraries(_xla_ffi PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)

install(TARGETS _xla_ffi LIBRARY DESTINATION jax_cudnn_ops)
