# A compiler launcher: cmake -P check_ptxas.cmake -- nvcc ARGUMENTS
# It fails if ptxas reports a register spill or serialized wgmma, either of which ruins a tuned
# kernel's speed and neither of which is a warning.
set(command "")
set(object "")
math(EXPR last "${CMAKE_ARGC} - 1")
foreach(index RANGE 4 ${last})
  list(APPEND command "${CMAKE_ARGV${index}}")
  if(CMAKE_ARGV${index} STREQUAL "-o")
    math(EXPR next "${index} + 1")
    set(object "${CMAKE_ARGV${next}}")
  endif()
endforeach()
execute_process(COMMAND ${command} -Xptxas=-v RESULT_VARIABLE status OUTPUT_VARIABLE report
                ERROR_VARIABLE report)
file(WRITE "${object}.ptxas.txt" "${report}")
if(NOT status EQUAL 0)
  message(NOTICE "${report}")
  message(FATAL_ERROR "nvcc failed")
endif()
string(REGEX MATCHALL "[^\n]*\n[^\n]* [1-9][0-9]* bytes spill[^\n]*|[^\n]*Performance Loss[^\n]*"
       faults "${report}")
if(faults)
  file(REMOVE "${object}")
  list(JOIN faults "\n" faults)
  message(NOTICE "${faults}")
  message(FATAL_ERROR "a tuned kernel spills registers or serializes wgmma")
endif()
