# A project outside repliq's tree, as a user would write it.
cmake_minimum_required(VERSION 3.25)
project(outside LANGUAGES CXX)

if(REPOSITORY)
  include(FetchContent)
  FetchContent_Declare(repliq GIT_REPOSITORY ${REPOSITORY} GIT_TAG ${COMMIT})
  FetchContent_MakeAvailable(repliq)
else()
  find_package(repliq 0.1 REQUIRED)
endif()
add_executable(outside ${EXAMPLE})
target_link_libraries(outside PRIVATE repliq::repliq)
