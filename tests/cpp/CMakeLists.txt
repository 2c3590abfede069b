include(FetchContent)
find_package(GTest QUIET)
if(NOT GTest_FOUND)
  message(NOTICE "GoogleTest is not installed (Debian: libgtest-dev), so it is downloaded")
  set(INSTALL_GTEST OFF)
  set(BUILD_GMOCK OFF)
  FetchContent_Declare(
    googletest
    URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
    URL_HASH SHA256=7b42b4d6ed48810c5362c265a17faebe90dc2373c885e5216439d37927f02926
    INACTIVITY_TIMEOUT 30)
  FetchContent_MakeAvailable(googletest)
endif()

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(blockscale_tests ${sources})
set_source_files_properties(
  tile_calls_test.cpp PROPERTIES INCLUDE_DIRECTORIES "${PROJECT_SOURCE_DIR}/tools"
  COMPILE_DEFINITIONS "BS_TILE_CALLS=\"${PROJECT_SOURCE_DIR}/tests/python/data/tile_calls.txt\"")
target_link_libraries(blockscale_tests PRIVATE blockscale blockscale_settings GTest::gtest_main)
add_test(NAME blockscale_tests COMMAND blockscale_tests --gtest_brief=1)
