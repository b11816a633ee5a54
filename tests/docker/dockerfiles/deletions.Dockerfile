FROM debian-test:12
RUN mkdir -p /work/old/deep && touch /work/old/deep/file /work/file
RUN rm -rf /work/old /usr/share/java /etc/issue* && mkdir /work/old && mv /work/file /work/moved
RUN rm /work/moved && mkdir /work/moved && rmdir /srv && echo file > /srv && mkfifo /work/pipe
COPY config /work/old
