cmake_minimum_required(VERSION 3.16)
project(dependencies CXX)

if(WAY STREQUAL add_subdirectory)
  add_subdirectory(${CHECKOUT} usbrdma)
else()
  include(FetchContent)
  FetchContent_Declare(usbrdma GIT_REPOSITORY ${CHECKOUT} GIT_TAG ${REVISION})
  FetchContent_MakeAvailable(usbrdma)
endif()

add_executable(dependencies ../dependencies.cpp)
target_link_libraries(dependencies PRIVATE usbrdma::usbrdma)

add_executable(two_lanes EXCLUDE_FROM_ALL ../two_lanes.cpp)
target_link_libraries(two_lanes PRIVATE usbrdma::compiled)
