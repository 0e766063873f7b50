# Inline PTX refers to its operands by number, and wgmma has up to 128 sums. So `template` is written once,
# and is filled in here for each width:
#   columns, sums        of the instruction's tile, and of one thread
#   sum_operands         "+f"(d[0]), "+f"(d[1]), ...
#   sum_list             {%0, %1, ...}
#   input0 to input7     the operands that follow the sums
function(generate_wgmma template output)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${template})
  file(READ ${template} form)
  set(overloads "")
  foreach(columns 32 64 128 256)
    math(EXPR sums "${columns} / 2")
    math(EXPR last "${sums} - 1")
    set(indices "")
    foreach(index RANGE ${last})
      list(APPEND indices ${index})
    endforeach()
    list(JOIN indices "]), \"+f\"(d[" sum_operands)
    set(sum_operands "\"+f\"(d[${sum_operands}])")
    list(JOIN indices ", %" sum_list)
    set(sum_list "{%${sum_list}}")
    foreach(index RANGE 7)
      math(EXPR number "${sums} + ${index}")
      set(input${index} %${number})
    endforeach()
    string(CONFIGURE "${form}" overload @ONLY)
    string(APPEND overloads "${overload}\n")
  endforeach()
  file(CONFIGURE OUTPUT ${output} CONTENT "${overloads}" @ONLY)
endfunction()
