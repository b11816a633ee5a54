FROM debian-test:12
RUN printf '#!/bin/sh\necho %s\n' "$((1 << 4))" > /usr/local/bin/shift && chmod +x /usr/local/bin/shift
RUN echo 'import sys\n\
print(sys.version_info[0])' > /check.py && python3 /check.py > /major
RUN umask > /umask && head -c 3000000 /dev/zero | tr '\0' x > /large && truncate -s 5M /sparse
