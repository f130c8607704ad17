# Spells out the headers' habits for Doxygen, and keeps each line at its number.

# The first comment is about the file.
NR == 1 { sub(/^\/\*/, "/** @file\\ilinebr ") }

# /* ---- A heading ---- */
/^\/\* ---- .* ---- \*\/$/ && !hidden {
    gsub(/^\/\* ---- |\.? ---- \*\/$/, "")
    $0 = (in_section ? "/** @} */ " : "") "/** @name " $0 " */ /** @{ */"
    in_section = 1
}

# The same in a longer comment, whose text then describes the section.
/^ \* ---- .* ----$/ {
    gsub(/^ \* ---- | ----$/, "")
    $0 = "*/ " (in_section ? "/** @} */ " : "") "/** @name " $0
    in_section = opening = 1
}
opening && /\*\/$/ { $0 = $0 " /** @{ */"; opening = 0 }

/@cond/ { hidden = 1 }
/@endcond/ { hidden = 0 }

# A comment covers the declarations up to the next blank line.
/^$/ { commented = 0 }
/^\/\*\*/ && !/@/ { commented = 1; first = "" }
/^(COVEY_API|COVEY_NODISCARD|COVEY_DEVICE_FN) / && commented && first { $0 = "/** @copydoc " first " */ " $0 }
commented && !first && /^(COVEY_API|COVEY_NODISCARD|COVEY_DEVICE_FN|covey_)/ && match($0, /covey_[a-z_0-9]+\(/) {
    first = substr($0, RSTART, RLENGTH - 1)
}

{ print }
END { if (in_section) print "/** @} */" }
