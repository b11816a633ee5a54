FROM debian-test:12
ENV PGDATA=/var/lib/task/data
RUN install -d -o postgres -g postgres -m 700 "$PGDATA"
USER postgres
RUN echo 15 > $PGDATA/PG_VERSION
VOLUME /var/lib/task/data
VOLUME ["/var/log/task", "/cache"]
STOPSIGNAL SIGINT
EXPOSE 5432
CMD postgres -c fsync=off
