from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("django_celery_resilient", "0001_initial")]

    operations = [
        migrations.RenameModel("Dial", "Counter"),
        migrations.AlterModelTable("Counter", "resilient_counter"),
        migrations.RenameModel("Tally", "MinuteStats"),
        migrations.AlterModelTable("MinuteStats", "resilient_minute_stats"),
        migrations.RenameModel("Notice", "SentAlert"),
        migrations.AlterModelTable("SentAlert", "resilient_sent_alert"),
        migrations.RenameField("Job", "ending", "outcome"),
    ]
