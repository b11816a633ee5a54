FROM debian-test:12
ENV A=one EMPTY=""
ENV A=two B=$A C=${A}s D=${NONE:-fallback} E=${A:+set} F=${EMPTY:-empty} G=${NONE:+never} H=${NONE:-${A}}
ENV SINGLE='$A' ESCAPED=\$A DOUBLE="a \"b\" \$A \n $A" SPACED=a\ b PRICE=5$ EQUALS=a=b
ENV LEGACY some words with "quotes" and $A
ENV PATH=/opt/$A/bin:$PATH
LABEL "with space"="$A" version=${B}
RUN env | grep -E '^([A-H]|SINGLE|ESCAPED|DOUBLE|SPACED|PRICE|EQUALS|LEGACY)=' | sort > /variables
