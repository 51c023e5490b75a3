import java.io.OutputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.server.MiniYARNCluster;

/**
 * A ResourceManager and two NodeManagers in one process, until it is killed.
 *
 * <p>Usage: MiniYarn DIRECTORY JARS. Writes the clients' configuration to DIRECTORY/conf, and
 * creates DIRECTORY/ready once both nodes are registered.
 */
public final class MiniYarn {
  private static final int NODES = 2;
  private static final int NODE_MIB = 16 * 1024;
  private static final int NODE_VCORES = 16;

  public static void main(String[] args) {
    try {
      start(Path.of(args[0]), args[1]);
    } catch (Throwable error) {
      error.printStackTrace();
      // Otherwise the threads of a half-started cluster keep the process alive.
      Runtime.getRuntime().halt(1);
    }
  }

  private static void start(Path directory, String jars) throws Exception {
    Path confDirectory = directory.resolve("conf");
    Configuration core = new Configuration(false);
    // skein fails on a default file system without a host, such as file:///. This view of a local
    // directory has one, and makes skein upload files as it would to HDFS.
    core.set("fs.defaultFS", "viewfs://localhost/");
    Path homes = Files.createDirectory(directory.resolve("user"));
    core.set("fs.viewfs.mounttable.localhost.link./user", homes.toUri().toString());
    core.set("hadoop.tmp.dir", directory.resolve("tmp").toString());
    write(core, confDirectory.resolve("core-site.xml"));

    Configuration site = new Configuration(false);
    site.set("yarn.application.classpath", confDirectory + "," + jars);
    site.setInt("yarn.client.application-client-protocol.poll-interval-ms", 50);
    // Clients of a dead cluster would otherwise retry for 15 minutes.
    site.setInt("yarn.resourcemanager.connect.max-wait.ms", 5000);
    site.setInt("yarn.resourcemanager.connect.retry-interval.ms", 500);
    // skein cannot find aggregated logs in this Hadoop's layout. Left in place, they are still
    // served by the NodeManagers after the application has ended.
    site.setBoolean("yarn.log-aggregation-enable", false);

    Configuration conf = new YarnConfiguration();
    conf.addResource(site);
    // The default is outside the view, and the ResourceManager would keep retrying it.
    conf.set("yarn.node-attribute.fs-store.root-dir", "/user/node-attributes");
    configureNodes(conf);
    configureScheduler(conf);

    System.setProperty("test.build.data", directory.resolve("nodes").toString());
    MiniYARNCluster cluster = new MiniYARNCluster("yarn", NODES, 1, 1);
    cluster.init(conf);
    cluster.start();
    if (!cluster.waitForNodeManagersToConnect(60_000)) {
      throw new IllegalStateException("The NodeManagers did not register.");
    }

    // The ports are known only now.
    for (String name : new String[] {"address", "scheduler.address", "webapp.address"}) {
      String key = "yarn.resourcemanager." + name;
      site.set(key, cluster.getConfig().get(key));
    }
    // skein's master sends heartbeats at half this interval, and by default only every 5 s. Set
    // for clients alone, so that the ResourceManager does not expire a master that is merely slow.
    site.setInt("yarn.am.liveness-monitor.expiry-interval-ms", 400);
    write(site, confDirectory.resolve("yarn-site.xml"));
    Files.createFile(directory.resolve("ready"));
  }

  private static void configureNodes(Configuration conf) {
    // The capacity is on paper only, so nothing is checked against the real machine.
    conf.setInt("yarn.minicluster.yarn.nodemanager.resource.memory-mb", NODE_MIB);
    conf.setInt("yarn.nodemanager.resource.cpu-vcores", NODE_VCORES);
    // Keeps Hadoop's own checks of each container's physical and virtual memory, which a
    // MiniYARNCluster would turn off. They run more often here, because tests are short.
    conf.setBoolean(YarnConfiguration.YARN_MINICLUSTER_CONTROL_RESOURCE_MONITORING, true);
    conf.setInt("yarn.nodemanager.container-monitor.interval-ms", 1000);
    // Otherwise this Hadoop leaves the killing to cgroups, even if it has none.
    conf.setBoolean("yarn.nodemanager.resource.memory.enforced", false);
    conf.setBoolean("yarn.nodemanager.disk-health-checker.enable", false);
    conf.setFloat(YarnConfiguration.NM_MAX_PER_DISK_UTILIZATION_PERCENTAGE, 100);
    conf.setInt("yarn.resourcemanager.nodemanagers.heartbeat-interval-ms", 100);
    // PATH is exported but has bash's default value, unless a service sets it.
    conf.set("yarn.nodemanager.env-whitelist", "JAVA_HOME,HADOOP_CONF_DIR,LANG,PATH,PYTHONPATH,TZ");
  }

  private static void configureScheduler(Configuration conf) {
    conf.setInt("yarn.scheduler.minimum-allocation-mb", 128);
    conf.setInt("yarn.scheduler.maximum-allocation-mb", NODE_MIB);
    conf.setInt("yarn.scheduler.maximum-allocation-vcores", NODE_VCORES);
    String prefix = "yarn.scheduler.capacity.";
    // The default calculator ignores vcores.
    conf.set(
        prefix + "resource-calculator",
        "org.apache.hadoop.yarn.util.resource.DominantResourceCalculator");
    conf.setFloat(prefix + "maximum-am-resource-percent", 1);
    conf.set(prefix + "root.queues", "default,training");
    for (String queue : new String[] {"default", "training"}) {
      conf.setInt(prefix + "root." + queue + ".capacity", 50);
      // Lets the one user fill the cluster from either queue.
      conf.setInt(prefix + "root." + queue + ".user-limit-factor", 2);
    }
  }

  private static void write(Configuration conf, Path file) throws Exception {
    try (OutputStream out = Files.newOutputStream(file)) {
      conf.writeXml(out);
    }
  }
}
