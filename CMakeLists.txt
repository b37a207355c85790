# For add_subdirectory and FetchContent: defines the header-only usbrdma::usbrdma, and
# usbrdma::compiled, which is built only if it is used. Meson builds, tests and installs the project.
cmake_minimum_required(VERSION 3.16...3.25)
project(usbrdma CXX)

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(usbrdma_libraries REQUIRED IMPORTED_TARGET GLOBAL liburing>=2.3 libibverbs)

add_library(usbrdma INTERFACE)
add_library(usbrdma::usbrdma ALIAS usbrdma)
target_include_directories(usbrdma SYSTEM INTERFACE include)
target_compile_features(usbrdma INTERFACE cxx_std_20)
target_link_libraries(usbrdma INTERFACE PkgConfig::usbrdma_libraries Threads::Threads)

add_library(usbrdma_compiled STATIC EXCLUDE_FROM_ALL src/usbrdma.cpp)
add_library(usbrdma::compiled ALIAS usbrdma_compiled)
set_target_properties(usbrdma_compiled PROPERTIES OUTPUT_NAME usbrdma POSITION_INDEPENDENT_CODE ON)
target_compile_definitions(usbrdma_compiled PUBLIC USBRDMA_SEPARATE_COMPILATION)
target_link_libraries(usbrdma_compiled PUBLIC usbrdma)
