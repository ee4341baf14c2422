cmake_minimum_required(VERSION 3.25)
project(torchwick LANGUAGES CXX)

option(TORCHWICK_TESTS "Build the C++ tests if GoogleTest is installed" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(MSVC)
  add_compile_options(/utf-8 /bigobj /Zc:__cplusplus /Zc:preprocessor)
  add_compile_definitions(NOMINMAX _CRT_SECURE_NO_WARNINGS)
else()
  add_compile_options(-Wall -Wextra $<$<CONFIG:Release>:-O2> $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/python_packages.cmake)

file(GLOB_RECURSE shaders CONFIGURE_DEPENDS csrc/kernels/*.wgsl)
add_custom_command(
  OUTPUT embedded_wgsl.cpp
  COMMAND "${CMAKE_COMMAND}" "-DFOLDER=${PROJECT_SOURCE_DIR}/csrc/kernels" -DOUTPUT=embedded_wgsl.cpp
          -P "${PROJECT_SOURCE_DIR}/cmake/embed_wgsl.cmake"
  DEPENDS ${shaders} cmake/embed_wgsl.cmake)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS csrc/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/csrc/(python|torch)/")
# Both extensions link to it, so that a process has one set of devices.
add_library(core SHARED ${core_sources} embedded_wgsl.cpp)
set_target_properties(core PROPERTIES OUTPUT_NAME torchwick_core CXX_VISIBILITY_PRESET default VISIBILITY_INLINES_HIDDEN ON
                      WINDOWS_EXPORT_ALL_SYMBOLS ON)
# Each folder is compiled as one file, which is far quicker. The macros of windows.h must not reach other files.
set_target_properties(core PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS core_sources)
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME folder)
  file(STRINGS "${source}" has_macros REGEX "<windows.h>")
  if(NOT (WIN32 AND has_macros))
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${folder})
  endif()
endforeach()
# These open another family's namespace than their neighbours do, and both have a kBatch.
set_source_files_properties(csrc/compiler/attention_fusion.cpp PROPERTIES UNITY_GROUP heads)
set_source_files_properties(csrc/compiler/output_norms.cpp PROPERTIES UNITY_GROUP recurrence)
if(LINUX)
  # Its own calls then stay direct, and never reach torch's copy of fmt.
  target_compile_options(core PRIVATE -fno-semantic-interposition)
  target_link_options(core PRIVATE -Wl,-Bsymbolic-functions)
endif()
target_include_directories(core PUBLIC csrc)
target_include_directories(core SYSTEM PUBLIC "${CMAKE_BINARY_DIR}/header_only" PRIVATE "${WGPU_FOLDER}/resources")
target_compile_definitions(core PUBLIC FMT_HEADER_ONLY)
find_package(Threads REQUIRED)
target_link_libraries(core PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)

set(origin "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
file(GLOB python_sources CONFIGURE_DEPENDS csrc/python/*.cpp)
Python_add_library(_core MODULE WITH_SOABI ${python_sources})
set_target_properties(_core PROPERTIES UNITY_BUILD ON INSTALL_RPATH "${origin}")
target_link_libraries(_core PRIVATE core)
install(TARGETS core _core LIBRARY DESTINATION _torchwick_startup RUNTIME DESTINATION _torchwick_startup)

# Instantiating torch's templates costs far more than our own code does, so files share that work. Each small batch
# lies within a large one, so names that do not clash with few cores cannot clash with many.
cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
if(cores LESS 8)
  set(batch 35)
else()
  set(batch 7)
endif()
set(TORCHWICK_UNITY_FILES ${batch} CACHE STRING "The files of a binding that are compiled as one; 7 suits rebuilding")

# torch has no stable ABI for devices, so each of its minor versions gets a binding.
file(GLOB_RECURSE torch_sources CONFIGURE_DEPENDS csrc/torch/*.cpp)
foreach(folder IN LISTS TORCH_FOLDERS)
  find_torch_version(version "${folder}")
  find_torch_libraries(libraries "${folder}")
  set(binding binding_${version})
  Python_add_library(${binding} MODULE WITH_SOABI ${torch_sources})
  target_include_directories(${binding} SYSTEM PRIVATE "${folder}/include" "${folder}/include/kineto")
  target_link_libraries(${binding} PRIVATE core ${libraries})
  # torch's libraries are in the package beside ours. On Windows, those and the core are loaded before this is.
  set_target_properties(${binding} PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY ${binding}
                        ARCHIVE_OUTPUT_DIRECTORY ${binding} UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE ${TORCHWICK_UNITY_FILES}
                        INSTALL_RPATH "${origin}/../../../torch/lib;${origin}/../../../_torchwick_startup")
  install(TARGETS ${binding} LIBRARY DESTINATION torchwick/_bindings/${version})
endforeach()

# The browser's runtime is plain files, which an export copies.
install(DIRECTORY web DESTINATION torchwick PATTERN node_modules EXCLUDE)

if(TORCHWICK_TESTS)
  find_package(GTest)
  if(GTest_FOUND)
    file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
    add_executable(core_tests ${test_sources})
    target_link_libraries(core_tests PRIVATE core GTest::gtest_main)
  endif()
endif()
